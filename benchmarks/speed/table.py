def line(result):
    figures = [f"{k} {v:.1f}" for k, v in result.items() if isinstance(v, float)]
    notes = ["fp32"] * (not result.get("bf16", True)) + ["NOT FINITE"] * (result.get("finite") is False)
    return f"{result['case']:46} {'  '.join(figures + notes)}  {result.get('error', '')[:110]!r}"
