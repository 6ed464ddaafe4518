apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: meshcoord
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: meshcoord}
