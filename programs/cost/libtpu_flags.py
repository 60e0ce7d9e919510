"""The compiler's flags in `LIBTPU_INIT_ARGS`."""


def ignored_flags(libtpu_init_args: str) -> tuple[str, ...]:
    """The names of the flags that do not change a price, each once, in the order given.

    That is all of them: no measured run was repeated with and without a flag, so none has a known
    effect. Prices are those of the measured runs, most of which had tuned flags.
    """
    words = (word.strip("'\"") for word in libtpu_init_args.split())
    return tuple(dict.fromkeys(word.partition("=")[0] for word in words if word.startswith("--")))
