"""Makes the name "allsum" known to `torch.distributed`. Every `import torch` runs this.

So it lives outside the package, imports nothing at its top, and lets no error out.
"""

NAME = "allsum"


def autoload() -> None:
    """The entry point. Where it fails, `import allsum.torch` shows why."""
    try:
        register()
    except Exception:
        return


def register() -> None:
    """Register the backend, unless it is registered or torch was built without `distributed`."""
    import torch.distributed as dist

    if not dist.is_available() or NAME in dist.Backend.backend_list:
        return
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    if type(dist.Backend._plugins) is dict:
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)


class _Plugins(dict[str, object]):
    """torch's table of plug-ins, in which it finds allsum only by name.

    Once `keys()` has any entry, torch gives a group such as "cpu:gloo" no default backend: the
    group calls itself "undefined", and loses its sequence numbers. Installing allsum must not do
    that to programs that never use it. See `_new_process_group_helper` in torch 2.13.
    """

    def keys(self) -> list[str]:  # type: ignore[override]
        return [name for name in self if name != NAME.upper()]


def _create(options: object, _backend_options: object) -> object:
    from allsum.torch.backend import create_group

    return create_group(options)
