"""`gaudi-ext sweep`. No part imports torch or the SDK: the cards belong to the trials."""


def main(argv: list[str]) -> None:
    # Late, since each trial's supervisor imports this package, and needs none of that.
    from optimum_gaudi_ext.cli.sweep import command

    command.main(argv)
