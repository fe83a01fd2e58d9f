"""Checking that the stages of a pipeline were built with the settings of one model."""

from parallel_state import AgreementError

from ..._index import ModelIndex

_ADVICE = "The stages are not parts of one model. Build every stage with the settings of the whole."


def shared_settings_of(index: ModelIndex) -> dict[str, str]:
    """The `shared_settings` of this rank's modules, by class. It raises if its chunks differ."""
    settings: dict[str, str] = {}
    for chunk in range(len(index.chunks)):
        for name, value in _settings_of_chunk(index, chunk).items():
            if settings.setdefault(name, value) != value:
                raise AgreementError(
                    f"{name}: {settings[name]} in an earlier chunk of this rank; {value} in "
                    f"chunk {chunk}. {_ADVICE}"
                )
    return settings


def require_one_model(index: ModelIndex, settings: dict[str, str]) -> None:
    """Raise if the stages differ in their `shared_settings_of`. Every stage calls this."""
    stages = index.stages
    stages.require_equal("GradientSync()", stages.all_gather(settings), _ADVICE)


def _settings_of_chunk(index: ModelIndex, chunk: int) -> dict[str, str]:
    """The `shared_settings` of the first module of each class."""
    settings: dict[str, str] = {}
    for _, module in index.modules_of(chunk):
        shared = vars(module).get("shared_settings")
        class_name = type(module).__name__.removeprefix("FSDP")  # FSDP2 makes a subclass
        for name, value in shared.items() if isinstance(shared, dict) else ():
            settings.setdefault(f"{name} of {class_name}", repr(value))
    return settings
