"""The options of a regimen, which simulate and design share."""

import click

from mflc.commands.shared import together

_MOST_TIMES = 100_000


def numbers_of(_: click.Context, __: click.Parameter, text: str | None) -> list[float] | None:
    numbers: list[float] = []
    try:
        for item in text.split(",") if text is not None else ():
            first, last, step = map(float, item.split(":") if ":" in item else (item, item, "1"))
            if not (step > 0 and 0 <= (last - first) / step < _MOST_TIMES - len(numbers)):
                raise ValueError(item)
            numbers += (round(first + k * step, 10) for k in range(int((last - first) / step + 1e-9) + 1))
    except ValueError:
        message = f"takes up to {_MOST_TIMES:,} numbers, singly or as FIRST:LAST:STEP, such as 0.5,1,2:24:2"
        raise click.BadParameter(message) from None
    return None if text is None else numbers


def _pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = {name.strip().upper(): value.strip() for name, _, value in (pair.partition("=") for pair in given)}
    if not all(pairs.values()) or len(pairs) < len(given):
        raise click.BadParameter("takes NAME=VALUE, once for each name")
    return pairs


regimen_options = together(
    click.option("--dose", type=float, help="A new regimen's dose, in the unit of AMT."),
    click.option("--per", metavar="COLUMN", help="The dose is for each unit of this column, such as WT."),
    click.option("--interval", type=float, help="The time between doses."),
    click.option("--doses", type=int, metavar="N", help="Their number. Default: enough to cover --times."),
    click.option("--steady-state", is_flag=True, help="The first dose is at steady state."),
    click.option("--infusion", type=float, metavar="TIME", help="Infuse each dose over this time. 0 is a bolus."),
    click.option("--cmt", type=click.IntRange(min=1), metavar="N", help="The input, such as 1 oral and 2 IV."),
    click.option("--covariate", "covariates", callback=_pairs, multiple=True, metavar="NAME=VALUE", help="For all."),
)
