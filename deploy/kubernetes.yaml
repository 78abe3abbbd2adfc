# A training job with artsync beside it, on Kubernetes 1.29 or later. First:
#   kubectl create secret generic artsync --from-file=token.json=$HOME/.config/artsync/token.json
apiVersion: batch/v1
kind: Job
metadata:
  name: run1
spec:
  template:
    spec:
      restartPolicy: Never
      # The time for the sidecar's last push. On eviction, the trainer's last save comes out of it too.
      terminationGracePeriodSeconds: 3600
      # One user for both containers, since some checkpoints are written with mode 0600.
      securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000, runAsNonRoot: true}
      initContainers:
        - name: artsync
          image: artsync # Built from deploy/Dockerfile.
          restartPolicy: Always # This makes it a sidecar.
          # Open files in another container cannot be seen, so quiet is not taken for an end.
          # A sidecar gets SIGTERM only once the trainer has exited, so the last push has its last save.
          # Under node pressure there is no grace, and a full emptyDir causes it. So it pushes and cleans as it goes.
          args: [watch, /runs, --idle, never, --snapshot-every, "checkpoint, 20m", --keep-last, "2", --push-on-exit]
          env:
            - {name: ARTSYNC_CREDENTIALS, value: /secret/token.json}
            - {name: ARTSYNC_TO, value: "drive:artsync"}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs}
            - {name: secret, mountPath: /secret, readOnly: true}
      containers:
        - name: trainer
          image: your-trainer
          command: [python, train.py, --out, /runs/run1]
          env:
            # If the command is torchrun: seconds to save after SIGTERM. The default is 30.
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "1800"}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - {name: runs, emptyDir: {}}
        - {name: secret, secret: {secretName: artsync, defaultMode: 0440}}
