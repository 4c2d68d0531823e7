"""The error for a mistake in the settings."""


class SettingsError(Exception):
    """The picker cannot start as it is set up. The message is one line that says what to change."""
