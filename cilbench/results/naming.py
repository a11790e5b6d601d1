"""Display names of a method and its settings, shared by progress messages and reports."""

from collections.abc import Mapping

from cilbench.results.schema import SettingValue


def format_row_name(method: str, overrides: Mapping[str, SettingValue]) -> str:
    """Return a name such as `drl lr=0.1`.

    Args:
        method: The method's name.
        overrides: The settings that differ from the defaults. Defaults are omitted, so that a method has
            one row in a report although its presets vary by dataset.
    """
    return " ".join([method, *(f"{key}={format_setting(value)}" for key, value in overrides.items())])


def format_setting(value: SettingValue) -> str:
    """Format `value` in the syntax of `--set`."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) or value is None else str(value)
