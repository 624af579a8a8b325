"""The errors that graphfix raises on purpose."""


class GraphfixError(ValueError):
    """The user's program or file cannot be given a meaning. The driver lets this through, unlike a rule's crash."""

    ag_pass_through = True  # or AutoGraph would turn it into a StagingError
