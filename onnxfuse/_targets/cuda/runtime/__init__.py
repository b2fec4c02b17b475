"""The cuda and emulator devices."""
