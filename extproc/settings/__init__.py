"""The picker's settings.

- `flags`: `Settings`, with one field for each flag.
- `parsers`: turn a flag's text into its value.
- `resources`: opens the ports and files that flags name.
- `errors`: `SettingsError`.
"""

from extproc.settings.errors import SettingsError
from extproc.settings.flags import Settings

__all__ = ["Settings", "SettingsError"]
