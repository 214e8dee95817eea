"""Run by graphs.py in Pharmpy's environment: builds the models of a plan, read as JSON from standard input."""

import json
import sys
import time

from pharmpy import modeling

ABSORPTION = {
    "FO": modeling.set_first_order_absorption,
    "ZO": modeling.set_zero_order_absorption,
    "SEQ-ZO-FO": modeling.set_seq_zo_fo_absorption,
}
ELIMINATION = {
    "MM": modeling.set_michaelis_menten_elimination,
    "ZO": modeling.set_zero_order_elimination,
    "MIX-FO-MM": modeling.set_mixed_mm_fo_elimination,
}


def moved(model, parent: dict, child: dict):
    """One edit of the parent, as Pharmpy's stepwise search makes it."""
    if child["absorption"] != parent["absorption"]:
        return ABSORPTION[child["absorption"]](model)
    if child["elimination"] != parent["elimination"]:
        return ELIMINATION[child["elimination"]](model)
    if child["peripherals"] != parent["peripherals"]:
        return modeling.set_peripheral_compartments(model, child["peripherals"])
    if child["lag"] != parent["lag"]:
        return modeling.add_lag_time(model)
    return modeling.set_transit_compartments(model, child["transits"] + (not child["depot"]), keep_depot=child["depot"])


def main() -> None:
    plan = json.load(sys.stdin)
    models = {str(plan["base"]): modeling.create_basic_pk_model("oral", plan["data"])}
    start, equations = time.process_time(), 0
    for parent, child in plan["moves"]:
        model = models[str(child)] = moved(models[str(parent)], parent, child)
        equations += len(model.statements.ode_system.eqs)
    print(json.dumps({"seconds": time.process_time() - start, "equations": equations}))


if __name__ == "__main__":
    main()
