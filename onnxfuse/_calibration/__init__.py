"""`--precision auto`: the fastest formats for a model's regions that keep its outputs within a tolerance."""
