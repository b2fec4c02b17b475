"""What a target and its devices must provide. There is no implementation here."""
