apiVersion: apps/v1
kind: Deployment
metadata:
  name: meshcoord
spec:
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: meshcoord}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: coordinator
          args:
            - serve
            - --listen=0.0.0.0:29400
            - --http=0.0.0.0:29401
            # The Service leads to either coordinator, and a follower points callers to the leader.
            - --advertise=[$(POD_IP)]
            - --store=etcd://meshcoord-etcd-0.meshcoord-etcd,meshcoord-etcd-1.meshcoord-etcd,meshcoord-etcd-2.meshcoord-etcd
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          volumeMounts:
            - {mountPath: /data, $patch: delete}
      volumes:
        - {name: data, $patch: delete}
