# Four hosts of eight GPUs, and a spare.
apiVersion: batch/v1
kind: Job
metadata:
  name: gpt
spec:
  completionMode: Indexed
  completions: 5
  parallelism: 5
  backoffLimit: 10
  # An agent exits with 0 only if the whole job has succeeded. A pod that came later would wait.
  successPolicy:
    rules: [{succeededCount: 1}]
  podFailurePolicy:
    rules:
      # Eviction or preemption. A new pod takes the host's place, and no restart is spent.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # The agent itself may have been signalled, so a new pod is worth a try.
      - action: Count
        onExitCodes: {containerName: train, operator: In, values: [137, 143]}
      # Bad usage (2), an operator's stop (3), or --max-restarts or --join-timeout is spent.
      - action: FailJob
        onExitCodes: {containerName: train, operator: NotIn, values: [137, 143]}
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      # A little longer than --shutdown-timeout, so that a checkpoint can be finished.
      terminationGracePeriodSeconds: 330
      containers:
        - name: train
          image: your-training-image
          command: [meshrun]
          args:
            - --coordinator=meshcoord:29400
            - --nnodes=4
            - --spares=1
            - --mesh=dp=-1,tp=8
            - --max-restarts=10
            - --join-timeout=7200  # Nodes may have to be made, and images pulled.
            - --shutdown-timeout=300
            - train.py
          env:
            - name: MESHCOORD_TOKEN
              valueFrom:
                secretKeyRef: {name: meshcoord-token, key: token}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
