"""The data sets of a TRL config, in each of the four ways that TRL and the alignment handbook name them."""

from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat

from sweeps.interop.data_sets import DataSet, data_sets_at, loaded_data_sets
from sweeps.interop.reading import ConfigReader, Entry
from trainables.data.templates import placeholder

_ENTRIES = list[dict[str, Any]]


class TrlData:
    """Finds the config's rows: `train`, and either `held_out` or the `held_out_size` that is split off."""

    def __init__(self, config: ConfigReader) -> None:
        self._config = config
        self.train: list[DataSet] = []
        self.held_out: list[DataSet] = []
        self.held_out_size: float | None = None
        if config.get("datasets", _ENTRIES):
            self._listed()
        elif config.has("dataset_mixture"):
            self._mixture()
        elif config.has("dataset_mixer"):
            self._mixer()
        elif config.has("dataset_name"):
            self._named()
        if not self.train:
            raise config.error(
                "dataset_name", " is missing, and so are datasets, dataset_mixture and dataset_mixer."
            )

    def _named(self) -> None:
        config = self._config
        name, subset = config.get("dataset_name", str), config.get("dataset_config", str)
        split = config.get("dataset_train_split", str) or "train"
        self.train = data_sets_at(config, "dataset_train_split", name, split, config=subset)
        strategy = config.document.tree.get("eval_strategy") or config.document.tree.get(
            "evaluation_strategy"
        )
        if strategy in ("steps", "epoch"):
            split = config.get("dataset_test_split", str) or "test"
            found = data_sets_at(config, "dataset_test_split", name, split, config=subset)
            self.held_out = [one for one in found if one.part.keys() != {"path"}]  # a file has no other split

    def _listed(self) -> None:
        config, shares = self._config, []
        for number, given in enumerate(config.get("datasets", _ENTRIES)):
            entry = Entry(config, f"datasets.{number}", given)
            entry.pass_over("path", "name", "data_dir", "data_files", "split", "revision")
            found = loaded_data_sets(config, entry.at, given)
            shares.append((entry, found, entry.get("fraction", NonNegativeFloat)))
            self._add(entry, found)
        self.held_out_size = config.get("test_split_size", float)
        if any(share is not None for *_, share in shares):
            self._take_fractions(shares)

    def _take_fractions(self, shares: list[tuple[Entry, list[DataSet], float | None]]) -> None:
        """Take the first rows of each, for the largest mix with these shares in which no row is repeated."""
        sized = [
            (one, one.columns.rows, share)
            for _, (one, *others), share in shares
            if share and not others and one.columns and one.columns.is_whole and "rows" not in one.part
        ]
        if len(sized) < len(shares):
            for entry, *_ in shares:
                self._config.ask(
                    f"{entry.at}.fraction",
                    "depends on how many rows each data set has, which init does not know for all",
                    'Give each a slice in its place, as in split: "train[:5000]".',
                )
            return
        unit = min(rows / share for _, rows, share in sized)
        for one, _, share in sized:
            one.part["rows"] = f":{round(share * unit)}"

    def _mixture(self) -> None:
        config = self._config
        mixture = Entry(config, "dataset_mixture", config.get("dataset_mixture", dict[str, Any]))
        for number, given in enumerate(mixture.get("datasets", _ENTRIES) or ()):
            entry = Entry(config, f"{mixture.at}.datasets.{number}", given)
            if not (name := entry.get("id", str)):
                raise config.error(entry.at, " needs an id.")
            split = entry.get("split", str) or "train"
            found = data_sets_at(config, entry.at, name, split, config=entry.get("config", str))
            if (weight := self._share(f"{entry.at}.weight", entry.get("weight", PositiveFloat))) < 1:
                for one in found:
                    one.part["sample"] = weight
            self._add(entry, found)
        self.held_out_size = mixture.get("test_split_size", float)
        mixture.pass_over("seed")
        mixture.ask_about_the_rest()

    def _mixer(self) -> None:
        """Take the first share of each train split, and the whole of each test split."""
        config = self._config
        shares = config.get("dataset_mixer", dict[str, NonNegativeFloat])
        subsets = config.get("dataset_configs", list[str | None]) or [None] * len(shares)
        if len(subsets) != len(shares):
            raise config.error("dataset_configs", " needs one name for each data set of dataset_mixer.")
        for (name, share), subset in zip(shares.items(), subsets, strict=True):
            for split in config.get("dataset_splits", list[str]) or ("train", "test"):
                found = data_sets_at(config, "dataset_splits", name, split, config=subset)
                if "train" not in split:
                    self.held_out += [one for one in found if one.part.keys() != {"path"}]
                elif share:
                    for one in found if self._share("dataset_mixer", share) < 1 else ():
                        if "rows" in one.part:
                            config.ask(
                                "dataset_mixer", "takes a share of a slice", "Write the two as one slice."
                            )
                        one.part.setdefault("rows", f":{100 * share:.6f}".rstrip("0").rstrip(".") + "%")
                    self.train += found

    def _share(self, key: str, share: float | None) -> float:
        if share and share > 1:
            raise self._config.error(key, f" has {share:g}, and a share of a data set is 1 at most.")
        return share or 1

    def _add(self, entry: Entry, found: list[DataSet]) -> None:
        for one in found:
            if names := entry.get("columns", list[str]):
                one.read_as(**{name: placeholder(name) for name in names})
        entry.ask_about_the_rest()
        self.train += found
