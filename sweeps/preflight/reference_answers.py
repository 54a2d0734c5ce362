"""How each kind of reference answers the held-out rows: a method that is fitted, a model, or an endpoint."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sweeps.config.references import ENDPOINT, MODEL, ReferenceSpec
from sweeps.folder.manifest import SweepManifest
from sweeps.folder.references import FITTED, FittedReference
from sweeps.folder.storage import Storage
from sweeps.preflight.existing_models import find_existing
from trainables.data.examples import Example, Question
from trainables.data.finetune.earlier import Place
from trainables.data.finetune.few_shot import FewShot
from trainables.data.finetune.prompted import examples_of, typical_of
from trainables.data.finetune.shapes import Chat, Plain, Sample
from trainables.data.finetune.store import Dataset
from trainables.errors import InputError
from trainables.references import REFERENCES
from trainables.references.reference import Reply
from trainables.references.served import label_instruction, served_replies
from trainables.references.texts import decoder_of, lesson_of
from trainables.references.trained import ModelJob, ModelReplies
from trainables.runners.model_answers import model_answers
from trainables.scoring.child_process import Child, ChildEnded

_MOST_TOKENS = 20_000_000  # of training rows. Beyond them a method takes a sample, to fit in memory
_MOST_FAILED = 0.2  # the share of an endpoint's calls. The rest might no longer be like the whole
_CALLS = "references/calls"


class Answering(ABC):
    """One reference of one sweep."""

    is_scored_by_loss = False

    def __init__(self, spec: ReferenceSpec, manifest: SweepManifest, storage: Storage) -> None:
        self._spec, self._manifest, self._storage, self._sweep = spec, manifest, storage, manifest.sweep
        self.model = self._sweep.values_of("model")[0]  # the rows are the same for every model
        self.data = Dataset(manifest.data.dirs[self.model])
        self.max_length = max(self._sweep.values_of("max_length"))

    @property
    @abstractmethod
    def key(self) -> object:
        """All that its answers depend on, besides the rows."""

    @abstractmethod
    def replies(self, questions: Sequence[Question], folder: Path) -> tuple[int, list[Reply]]:
        """Return the number of training rows that it learned from, and its replies. `folder` is its own."""

    def _prompt(self, system: str, *, chat: bool | None) -> FewShot:
        """Return the reference's `system` and `shots` of the training rows."""
        rows = self.data.samples("train") if self._spec.shots else []
        examples = examples_of(rows, self._spec.shots or 0, self._sweep.search.seed)
        return FewShot.of(system, list(map(_as_chat, examples)) if chat else examples, typical_of(rows))


def _as_chat(sample: Sample) -> Sample:
    if not isinstance(sample, Plain):
        return sample
    said = {"user": sample.prompt, "assistant": sample.completion.strip()}
    return Chat([{"role": role, "content": text} for role, text in said.items()], [])


class _Fitted(Answering):
    @property
    def _train_rows(self) -> int | None:
        samples = self._sweep.values_of("train_rows")
        return max(samples) if all(samples) else None

    @property
    def key(self) -> object:
        spec = self._spec
        return [
            spec.method,
            spec.model_in_use,
            self._manifest.data.has_labels,
            self.max_length,
            self._train_rows,
        ]

    def replies(self, questions: Sequence[Question], folder: Path) -> tuple[int, list[Reply]]:
        manifest, spec, data = self._manifest, self._spec, self.data
        decode = decoder_of(data, trust_remote_code=manifest.sweep.trust_remote_code)
        lesson, template = lesson_of(self._examples(), data, decode, has_labels=manifest.data.has_labels)
        (folder / FITTED).mkdir()
        template.save(folder / FITTED)
        REFERENCES[spec.kind].fit(lesson, spec.model_in_use, manifest.base, folder / FITTED)
        fitted = FittedReference(spec.kind, folder, decode)
        return len(lesson.texts), fitted.replies(
            [q.prompt_ids for q in questions], [q.row for q in questions]
        )

    def _examples(self) -> Sequence[Example]:
        """Return the rows of the arm that has most, or as many of them as `_MOST_TOKENS` allows."""
        sizes, wanted = self._manifest.data.row_sizes[self.model], self._train_rows
        most = max(1, sizes.whole_rows * _MOST_TOKENS // sizes.train_tokens)
        rows = most if most < (wanted or sizes.whole_rows) else wanted
        return self.data.training(self.max_length, "completion", rows)


class _Model(Answering):
    def __init__(self, spec: ReferenceSpec, manifest: SweepManifest, storage: Storage) -> None:
        super().__init__(spec, manifest, storage)
        sweep, labels = self._sweep, manifest.labels_of(self.model).names
        self._found = find_existing(
            spec, manifest.base, sweep.data_spec, labels, trusted=sweep.trust_remote_code
        )
        # Free text is hardly ever exact. Without arms, all references must be scored alike to be ranked.
        are_alike = sweep.arms or all(one.kind == MODEL for one in sweep.references.values() if one)
        self.is_scored_by_loss = bool(are_alike) and not sweep.metrics and not manifest.data.has_labels

    @property
    def key(self) -> object:
        asked = self._spec.model_dump(exclude={"model"})
        return [
            self._found.fingerprint,
            asked,
            self._sweep.max_new_tokens,
            self.max_length,
            self.is_scored_by_loss,
        ]

    def replies(self, questions: Sequence[Question], folder: Path) -> tuple[int, list[Reply]]:
        model, spec, earlier = self._found.model, self._spec, self._found.trained_on
        if spec.system or spec.shots:
            model = replace(model, prompt=self._prompt(spec.system or "", chat=model.spec.chat))
        room = 0 if self.is_scored_by_loss else self._sweep.max_new_tokens
        replies = model.replies(questions, room, self._sweep.resources.asked_device, _in_child)
        if earlier:
            places = earlier.places((one.row for one in questions), self._sweep.data_spec.group)
            seen = Reply("", {}, error="it was trained on them")
            replies = [
                seen if place == Place.TRAIN else one for one, place in zip(replies, places, strict=True)
            ]
        return 0, replies


def _in_child(job: ModelJob) -> ModelReplies:
    child = Child("answers for a reference")
    try:
        found = child.call(model_answers, job.model_dump(mode="json"), seconds=None)
    except ChildEnded:
        found = "its process died, with the error above or for want of memory"
    finally:
        child.end()
    if isinstance(found, str):
        raise InputError(found)
    return ModelReplies.model_validate(found)


class _Served(Answering):
    @property
    def key(self) -> object:
        asked = self._spec.model_dump(exclude={"api_key_env", "concurrency"})
        return [asked, self._manifest.labels_of(self.model).names, self._sweep.max_new_tokens]

    def replies(self, questions: Sequence[Question], folder: Path) -> tuple[int, list[Reply]]:
        spec, labels = self._spec, self._manifest.labels_of(self.model).names
        system = spec.system if spec.system is not None or not labels else label_instruction(labels)
        prompt, room = self._prompt(system or "", chat=True), spec.max_tokens or self._sweep.max_new_tokens
        self._storage.fetch(_CALLS)
        cache = self._storage.folder / _CALLS / "replies.jsonl"
        try:
            replies = served_replies(spec.client, questions, self._sweep.data_spec, prompt, room, cache)
        finally:
            if cache.exists():
                self._storage.store(_CALLS)
        failed = [reply.error for reply in replies if reply.error]
        if len(failed) > _MOST_FAILED * len(replies):
            raise InputError(f"{len(failed):,} of {len(replies):,} calls failed: {failed[-1]}")
        # What a server says of a request may quote it, and these reasons go to MLflow.
        return 0, [reply._replace(error="its calls failed") if reply.error else reply for reply in replies]


def answering_for(spec: ReferenceSpec, manifest: SweepManifest, storage: Storage) -> Answering:
    kinds: dict[str, type[Answering]] = {MODEL: _Model, ENDPOINT: _Served}
    return kinds.get(spec.kind, _Fitted)(spec, manifest, storage)
