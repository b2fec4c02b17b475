"""Layouts, launches and the arena for given shapes. Touches no device."""
