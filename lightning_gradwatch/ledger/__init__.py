"""From suspicions to findings: confirmation, precedence, wording, and the plan for the next steps."""
