"""References: cheap ways to answer a sweep's rows, with which the tuned model is compared.

To add one, subclass `Reference` in a new file of this folder and make one instance there.
"""

from trainables.extensions.table import Table
from trainables.references.reference import Reference

REFERENCES: Table[Reference] = Table(__name__, Reference, "a method of reference", first=("tfidf",))
