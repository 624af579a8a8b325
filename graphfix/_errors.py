"""The errors that graphfix raises on purpose."""


class GraphfixError(ValueError):
    """The user's program or file cannot be given a meaning. The driver lets this through, unlike a rule's crash."""

    ag_pass_through = True  # or AutoGraph would turn it into a StagingError


def unsupported(name: str, release: str) -> GraphfixError:
    """For a private name of TensorFlow or Keras that is not where graphfix expects it."""
    return GraphfixError(
        f"graphfix needs {name}, which it cannot find under TensorFlow {release}. "
        "Run `graphfix doctor`, and install a release of TensorFlow and Keras that graphfix supports."
    )
