"""One file for each command, with its Python twin. They put the other folders together."""
