"""From the files that users have to the tokens that trials share."""
