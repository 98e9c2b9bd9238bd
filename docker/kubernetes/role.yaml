# All that the Kubernetes launcher needs. Name Airflow's account below, and run:
#   kubectl apply --namespace NAMESPACE --filename role.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-torch
rules:
  - { apiGroups: [batch], resources: [jobs], verbs: [create, get, patch, delete] }
  - { apiGroups: [""], resources: [secrets, services], verbs: [create] }
  - { apiGroups: [""], resources: [pods, events], verbs: [list] }
  - { apiGroups: [""], resources: [namespaces, pods/log], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: airflow-torch
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: airflow-torch }
subjects:
  - { kind: ServiceAccount, name: airflow } # add its namespace, if that is another
