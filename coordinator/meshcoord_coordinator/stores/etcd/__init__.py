"""The store on etcd, which several coordinators can share."""
