# The first coordinator to start fills this in, unless you have put a `token` there.
apiVersion: v1
kind: Secret
metadata:
  name: meshcoord-token
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: meshcoord
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: meshcoord-token
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [meshcoord-token]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: meshcoord-token
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: meshcoord-token}
subjects:
  - {kind: ServiceAccount, name: meshcoord}
