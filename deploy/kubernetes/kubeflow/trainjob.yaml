# An unmodified Hugging Face Trainer on two hosts of one CPU.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: example
spec:
  runtimeRef: {name: meshcoord}
  trainer:
    numNodes: 2
    command: [meshrun, --snapshots, examples/trainer.py]
    resourcesPerNode:
      # With GPUs, add a limit such as nvidia.com/gpu: 8, and a worker is started for each.
      requests: {cpu: 500m, memory: 1Gi}
