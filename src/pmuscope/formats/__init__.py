"""Files written by other programs."""
