"""A trial's model as other tools load it, with a card, and a check that it answers as the trial did."""
