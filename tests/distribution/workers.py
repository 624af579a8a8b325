"""What the processes of a test cluster run. `workers.py KIND FILE` leaves their findings in the file."""

import pickle
import sys
from pathlib import Path

import keras
import tensorflow as tf
import tf_keras
from replicas import ReplicaTrainer, dense_run, fitted
from training import batches

import graphfix
from tools import cluster

LOOPS = {
    "keras": (lambda: keras.optimizers.Adam(0.01), {}),
    "per replica": (lambda: tf_keras.optimizers.Adam(0.01, global_clipnorm=1.0), {"per_replica": True}),
    "made dense": (lambda: keras.optimizers.Adagrad(0.01), {"transform": tf.convert_to_tensor}),
}

ON_A_SERVER = {
    "sgd": lambda: keras.optimizers.SGD(0.01, clipnorm=1.0),
    "adagrad": lambda: keras.optimizers.Adagrad(0.01),
    "adam": lambda: tf_keras.optimizers.Adam(0.01, global_clipnorm=1.0),
}


def steps():
    return batches(10, size=25)


def log(step):
    return [(remark.rule, remark.outcome, remark.message) for remark in graphfix.report(step).remarks]


def mirrored_worker(job):
    strategy, found = tf.distribute.MultiWorkerMirroredStrategy(), {}
    data = steps()

    def train(decorate, make_optimizer, **kwargs):
        trainer = ReplicaTrainer(strategy, decorate, make_optimizer, **kwargs).run(data[:2])
        before = cluster.bytes_sent()
        trainer.run(data[2:-1])
        sent = (cluster.bytes_sent() - before) / len(data[3:])
        return trainer.run(data[-1:]), sent

    def clipping():
        return keras.optimizers.Adam(0.01, global_clipnorm=1.0)

    for name, (make_optimizer, kwargs) in {**LOOPS, "clipped shares": (clipping, {})}.items():
        trainer, sent = train(graphfix.optimize, make_optimizer, **kwargs)
        found[name] = {"table": trainer.copies()[0], "log": log(trainer.optimized), "sent": sent}
    found["tf.function"] = {"sent": train(tf.function, clipping)[1], "table": dense_run(strategy, clipping, data)}
    model = fitted(strategy, tf_keras, graphfix.optimize, global_clipnorm=0.5)
    found["fit"] = {"table": model.get_weights()[0], "log": log(model)}
    return found


def parameter_server_task(job):
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if job != "chief":
        tf.distribute.Server(resolver.cluster_spec(), job, resolver.task_id).join()
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

    def train(make_optimizer):
        trainer = ReplicaTrainer(strategy, graphfix.optimize, make_optimizer)
        for batch in steps():
            coordinator.schedule(trainer.step, batch)
            coordinator.join()  # one step at a time, so that there is one right answer
        return {"table": trainer.table.numpy(), "log": log(trainer.step)}

    return {name: train(make_optimizer) for name, make_optimizer in ON_A_SERVER.items()}


CLUSTERS = {
    "mirrored": ({"worker": 2}, mirrored_worker),
    "servers": ({"chief": 1, "worker": 1, "ps": 1}, parameter_server_task),
}

if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(cluster.run_tasks(*CLUSTERS[sys.argv[1]], seconds=300)))
