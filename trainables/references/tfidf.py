"""`tfidf`: a text's words and characters, weighted by their rarity, and a linear support vector machine."""

import json
import warnings
from pathlib import Path
from typing import Any

from trainables.references.heads import Head, fit_head
from trainables.references.reference import Answerer, Lesson, Reference

_TERMS = "terms.json"
_MOST_TERMS = 50_000  # of each kind
_MOST_CHARACTERS = 10_000_000  # beyond these, runs of characters take minutes and gigabytes, and add little
# Each is stored with its terms, so a change here leaves stored references as they are.
_WORDS = {"analyzer": "word", "ngram_range": (1, 2), "token_pattern": r"\w+|[^\w\s]", "sublinear_tf": True}
_CHARACTERS = {"analyzer": "char_wb", "ngram_range": (2, 5), "sublinear_tf": True}
_STORED = ("analyzer", "token_pattern", "sublinear_tf")


class Tfidf(Reference):
    name = "tfidf"

    def fit(self, lesson: Lesson, model: str | None, base: Path, folder: Path) -> None:
        import numpy as np
        from scipy import sparse
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.svm import LinearSVC

        is_small = sum(map(len, lesson.texts)) <= _MOST_CHARACTERS
        parts, stored = [], []
        for options in (_WORDS, _CHARACTERS) if is_small else (_WORDS,):
            vectorizer = TfidfVectorizer(**options, max_features=_MOST_TERMS, dtype=np.float32)
            parts.append(vectorizer.fit_transform(lesson.texts))
            terms = vectorizer.get_feature_names_out().tolist()
            stored.append(options | {"terms": terms, "idf": vectorizer.idf_.tolist()})
        (folder / _TERMS).write_text(json.dumps(stored), encoding="utf-8")
        # Neither warning leaves the user anything to do: one is about many labels with few rows.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.simplefilter("ignore", UserWarning)
            fit_head(sparse.hstack(parts, format="csr"), lesson, LinearSVC(random_state=0), folder)

    def load(self, folder: Path) -> Answerer:
        from scipy import sparse

        vectorizers = list(map(_vectorizer, json.loads((folder / _TERMS).read_bytes())))
        head = Head(folder, is_logistic=False)
        return lambda queries: head.replies(
            sparse.hstack([one.transform([query.text for query in queries]) for one in vectorizers], "csr")
        )


def _vectorizer(stored: dict[str, Any]) -> Any:
    import numpy as np
    from sklearn.feature_extraction.text import TfidfVectorizer

    options = {name: stored[name] for name in _STORED if name in stored}
    vectorizer = TfidfVectorizer(
        **options, ngram_range=tuple(stored["ngram_range"]), vocabulary=stored["terms"], dtype=np.float32
    )
    vectorizer.idf_ = np.array(stored["idf"], dtype=np.float32)
    return vectorizer


TFIDF = Tfidf()
