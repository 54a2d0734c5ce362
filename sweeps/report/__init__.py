"""`report.html` and `trials.csv`. They show the results, and change nothing."""
