from squeezr_addons.accounting.models import Cost, Saving, Summary, Totals
from squeezr_addons.cli.launch import format_launch_summary


def test_launch_summary_reports_negative_saving_as_loss():
    totals = Totals(requests=2, tokens_after=1100, tokens_saved=-100, cost_usd=1.1, saved_usd=-0.1)
    line = format_launch_summary(Summary(totals))
    assert line.endswith("100 input tokens added (10%); net loss $0.10 at list prices, 10% of the bill.")


def test_launch_summary_names_compactions_and_cache_costs():
    summary = Summary(Totals(requests=2), compactions={"read cost": Cost(2, 90_000, 0.3)})
    summary.by_technique = {"compaction writes": Saving(0, -0.3), "long TTL": Saving(0, 1.2)}
    assert format_launch_summary(summary).endswith(
        "2 compactions (read cost) removed 90,000 tokens; compaction writes cost $0.30; long TTL saved $1.20."
    )
