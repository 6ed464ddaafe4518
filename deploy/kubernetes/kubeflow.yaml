# A PyTorchJob with `meshrun` in place of `torchrun`, and the token. The operator's PET_* variables
# say the rest, and the Master's agent embeds the coordinator. Workers that fail are restarted, but a
# pod that is evicted fails the job; gpu-job.yaml survives that.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: gpt
spec:
  nprocPerNode: auto
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          enableServiceLinks: false
          containers:
            - name: pytorch
              image: your-training-image
              command: [meshrun, --max-restarts=3, train.py]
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
    Worker:
      replicas: 3
      restartPolicy: Never
      template: *pod
