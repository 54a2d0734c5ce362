"""`embedding`: a frozen sentence-transformers model, and a logistic regression on its vectors."""

import json
from pathlib import Path
from typing import Any

from trainables.errors import MissingFileError
from trainables.models.hub import download
from trainables.references.heads import Head, fit_head
from trainables.references.reference import Answerer, Lesson, Reference

_SOURCE, _COPY = "encoder.json", "encoder"
_INVERSE_PENALTY = 30.0  # scikit-learn's C. Its default of 1 is far too strict for vectors of length 1


class Embedding(Reference):
    """A hub's model is stored by its name and commit, and a local one as a copy, since folders move."""

    name = "embedding"
    default_model = "sentence-transformers/all-MiniLM-L6-v2"

    def fit(self, lesson: Lesson, model: str | None, base: Path, folder: Path) -> None:
        from sklearn.linear_model import LogisticRegression

        assert model is not None
        if (local := base / Path(model).expanduser()).is_dir():
            encoder = _encoder(str(local))
            encoder.save(str(folder / _COPY), create_model_card=False)
        elif model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise MissingFileError(f"model: there is no folder {local}.")
        else:
            source = {"model": model, "revision": download(model, local, None, ["config.json"]).name}
            encoder = _encoder(**source)
            (folder / _SOURCE).write_text(json.dumps(source), encoding="utf-8")
        classifier = LogisticRegression(C=_INVERSE_PENALTY, max_iter=1000)
        fit_head(_vectors(encoder, lesson.texts), lesson, classifier, folder)

    def load(self, folder: Path) -> Answerer:
        if (folder / _SOURCE).exists():
            source = json.loads((folder / _SOURCE).read_bytes())
            encoder = _encoder(source["model"], source["revision"])
        else:
            encoder = _encoder(str(folder / _COPY))
        head = Head(folder, is_logistic=True)
        return lambda queries: head.replies(_vectors(encoder, [query.text for query in queries]))


def _encoder(model: str, revision: str | None = None) -> Any:
    import transformers
    from sentence_transformers import SentenceTransformer

    transformers.utils.logging.disable_progress_bar()
    # On the CPU, since this process would hold a GPU's memory for as long as the trials need it.
    return SentenceTransformer(model, revision=revision, device="cpu", trust_remote_code=False)


def _vectors(encoder: Any, texts: list[str]) -> Any:
    return encoder.encode(texts, normalize_embeddings=True, show_progress_bar=False)


EMBEDDING = Embedding()
