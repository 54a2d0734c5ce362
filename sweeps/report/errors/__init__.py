"""The report's errors: `answers` reads them, `views` and `labels` count them, `section` shows them."""
