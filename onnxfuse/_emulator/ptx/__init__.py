"""From PTX text to the instructions that the core runs."""
