"""A folder that `ollama create` takes: the GGUF file and a Modelfile."""

import re
import shlex
from pathlib import Path

from sweeps.exports.formats.gguf import FILE, Gguf
from sweeps.exports.saved_trial import SavedTrial
from sweeps.exports.templates import go_template

_CONTEXT = 4096  # Ollama's usual. It cuts a longer prompt short


class Ollama(Gguf):
    name = "ollama"
    only_file = None

    def write(self, saved: SavedTrial, folder: Path) -> None:
        super().write(saved, folder)
        needed = max(_CONTEXT, saved.settings.max_length + saved.max_new_tokens)
        lines = [f"FROM ./{FILE}", f'TEMPLATE """{go_template(self._prompting.layout)}"""']
        # The template falls back on it too, so one that a Modelfile cannot quote is not lost.
        if (
            (system := self._prompting.system)
            and '"' not in system
            and system.replace("\n", "").isprintable()
        ):
            lines.append(f'SYSTEM """{system}"""')
        stops = (self._tokenizer.decode([token]) for token in saved.data.stop_ids)
        lines += [f'PARAMETER stop "{stop}"' for stop in stops]
        lines += [
            "# Greedy, as the sweep's metrics were taken",
            "PARAMETER temperature 0",
            "PARAMETER top_k 1",
            "PARAMETER repeat_penalty 1",
            f"PARAMETER num_predict {saved.max_new_tokens}",
            f"PARAMETER num_ctx {min(needed, self._architecture.context(self._config))}",
        ]
        (folder / "Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")

    def next_command(self, saved: SavedTrial, path: Path) -> str:
        name = re.sub(r"[^a-z0-9]+", "-", saved.manifest.sweep.name.lower())[:60].strip("-") or "model"
        return f"ollama create {name} -f {shlex.quote(str(path / 'Modelfile'))} && ollama run {name}"


OLLAMA = Ollama()
