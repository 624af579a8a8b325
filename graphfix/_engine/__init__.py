"""What a rule is, and the driver that runs rules. It knows no law."""
