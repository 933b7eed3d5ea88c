"""The library behind ``tapegraph train``, and behind ``run`` on many examples.

``folders``, ``masks`` and ``tables`` read data, each to the interface in ``source``. ``examples``, ``batches`` and
``augmentation`` feed the ``loop``, whose recipe is in ``rates`` and ``clipping``. ``validation`` scores an epoch, and
``log`` and ``report`` show it. ``state`` lets a run resume, ``fine_tuning`` derives a training program for a tape that
only predicts, and ``answers`` puts a trained one to use.
"""
