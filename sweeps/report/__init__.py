"""`report.html` and the CSV files. They show the results, and change nothing."""
