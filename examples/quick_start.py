"""Add one callback, and learn why the encoder does not learn."""

import lightning as L
from digits import Detached

from lightning_gradwatch import GradWatch

watch = GradWatch()
L.Trainer(max_epochs=1, devices=1, callbacks=[watch]).fit(Detached())

for finding in watch.findings:
    print(finding.check, finding.params, finding.location)
print("head.weight:", watch.stats["head.weight"])
