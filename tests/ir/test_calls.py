import tensorflow as tf

from graphfix._ir.calls import CallSites, bodies, specialize
from graphfix._ir.edit import Edit
from graphfix._ir.live import read_concrete_function


def test_call_sites_follow_edits_and_their_undoing():
    inner = tf.function(tf.exp)
    outer = tf.function(lambda x: inner(x))
    module = read_concrete_function(tf.function(lambda x: outer(x) + inner(x)).get_concrete_function(tf.ones([])))
    sites = CallSites(module)
    indirect, direct = (node for node in module.main.nodes.values() if bodies(node))
    (shared,), (middle,) = bodies(direct), bodies(indirect)
    assert {site.graph for site in sites.of(shared)} == {module.main, middle}

    Edit(indirect).inline_call(indirect)
    assert [site.graph for site in sites.of(shared)] == [module.main] * 2  # not the call in the dead function
    (own,) = specialize(direct)
    assert sites.only(own) is direct and sites.only(shared) not in (None, direct)

    module.roll_back(0)
    assert {site.graph for site in sites.of(shared)} == {module.main, middle} and not sites.of(own)
