"""The training loop and what it steps. A `Job` goes in, and `Record`s come out."""
