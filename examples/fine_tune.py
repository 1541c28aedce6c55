"""Fine-tune timm/resnet18.a1_in1k on FOLDER/train/CLASS/*.jpg, and check it on FOLDER/val.

`python fine_tune.py FOLDER [WEIGHTS]` needs what resnet18.py needs. Run it again to resume.
"""

import sys

from resnet18 import ResNet18, download_weights, load_weights

import staticgraph as sg
from staticgraph import datasets as D
from staticgraph.training import StandardUpdater, Trainer, extensions

EPOCHS, BATCH, folder, weights = 5, 16, sys.argv[1], sys.argv[2:]
augment = D.RandomResizedCrop(224, scale=(0.35, 1)), D.RandomHorizontalFlip()
train = D.ImageFolder(f"{folder}/train", *augment, D.Normalize())
middle = D.Resize(236), D.CenterCrop(224)
valid = D.ImageFolder(f"{folder}/val", *middle, D.Normalize(), classes=train.classes)

net = ResNet18()
load_weights(net, weights[0] if weights else download_weights())
net.freeze().keep_in_test_mode()  # Neither the trunk's weights nor its averages move.
net.fc = sg.links.Linear(512, len(train.classes))
model = sg.links.Classifier(net)
optimizer = sg.optimizers.AdamW(lr=0.01, weight_decay=0.05).setup(model)

updater = StandardUpdater(sg.iterators.SerialIterator(train, BATCH), optimizer)
trainer = Trainer(updater, (EPOCHS, "epoch"), out="fine_tuned")
steps = EPOCHS * len(train) // BATCH + 1
trainer.extend(extensions.CosineShift("lr", steps, warmup=steps // 10))
trainer.extend(extensions.Evaluator(sg.iterators.SerialIterator(valid, BATCH, False, False), model))
trainer.extend(extensions.LogReport())
trainer.extend(extensions.PrintReport(["epoch", "main/loss", "validation/main/accuracy"]))
trainer.extend(extensions.snapshot(n_retains=1, autoload=True))
trainer.run()

sg.onnx.export(net, valid[0][0][None], "fine_tuned/model.onnx", input_shapes=("batch", 3, 224, 224))
