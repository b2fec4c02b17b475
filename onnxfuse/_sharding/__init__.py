"""Split an ordinary transformer into one model for each rank."""
