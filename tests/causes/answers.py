import os

# With ANOMALY_SCAN=aten, as on a GPU, an op's values are often gone before they are wanted.
VALUES_ARE_GONE = os.environ.get("ANOMALY_SCAN") == "aten"
MORE_GENERAL = {"masks-added-together": "overflow"}


def fair_answers(cause):
    """Without the values a report may say less, but never something else."""
    return {cause, MORE_GENERAL.get(cause), None} if VALUES_ARE_GONE else {cause}
