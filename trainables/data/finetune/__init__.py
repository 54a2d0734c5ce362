"""This package turns a user's rows into the tokenized splits that fine-tuning trials read.

A *row* is one record of the user's data. `shapes.py` reads it as a *sample*: a prompt and a completion, or a
chat. `splits.py` deals the samples to train, eval and test. `tokens.py` turns each into one or more
*examples*, which are sequences of token ids, and `writer.py` stores them. `prepare.py` runs all this once and
caches the folder, so that a trial only has to open it with `store.Dataset`.
"""
