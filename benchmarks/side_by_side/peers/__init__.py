"""What a user could run instead. These modules import nothing of Sweepwright."""
