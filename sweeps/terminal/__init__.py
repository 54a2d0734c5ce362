"""What the commands print. It shows the results, and changes nothing."""
