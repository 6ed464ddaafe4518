# Four hosts of eight GPUs, and a spare.
apiVersion: batch/v1
kind: Job
metadata:
  name: gpt
spec:
  completionMode: Indexed
  completions: 5
  parallelism: 5
  # A pod that keeps landing on a sick node uses up its own tries, and the spare takes its place.
  backoffLimitPerIndex: 4
  maxFailedIndexes: 1
  # As many as --nnodes. The Job then needs neither its spare nor a sick node's pod to succeed.
  # Remove it if the pod runs anything after meshrun, which it would cut short.
  successPolicy:
    rules: [{succeededCount: 4}]
  podFailurePolicy:
    rules:
      # Eviction or preemption. A new pod takes the host's place, and no restart is spent.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      # The node was refused (2), or the agent was signalled. A new pod is worth a try.
      - action: Count
        onExitCodes: {containerName: train, operator: In, values: [2, 137, 143]}
      # If the job has failed or was stopped, every pod ends like this, and so the Job fails.
      - action: FailIndex
        onExitCodes: {containerName: train, operator: NotIn, values: [2, 137, 143]}
  template:
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      # A little longer than --shutdown-timeout, so that a checkpoint can be finished.
      terminationGracePeriodSeconds: 330
      containers:
        - name: train
          image: localhost/meshcoord-training:dev  # From deploy/docker/training.Dockerfile.
          command: [meshrun]
          args:
            - --coordinator=meshcoord:29400
            - --device=cuda  # A node that shows no GPU is refused.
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
            # These tell this Job from any other of its name.
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: JOB_UID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
          resources:
            # Pods that request no CPU and no memory are the first to be evicted.
            requests: {cpu: "64", memory: 512Gi}
            # Without the RDMA devices, NCCL uses TCP. Their name is your device plugin's.
            limits: {nvidia.com/gpu: 8, rdma/rdma_shared_device_a: 1}
          securityContext:
            capabilities: {add: [IPC_LOCK]}  # For RDMA.
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
