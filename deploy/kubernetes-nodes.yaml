# One run on four pods, each with a disk of its own. The trainer's image has artsync installed. First:
#   kubectl create secret generic artsync --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: v1
kind: Service
metadata:
  name: run1
spec:
  clusterIP: None # So that the pods find run1-0.run1.
  publishNotReadyAddresses: true
  selector: {job-name: run1}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: run1
spec:
  completionMode: Indexed # This sets JOB_COMPLETION_INDEX.
  completions: 4
  parallelism: 4
  backoffLimit: 40 # When one pod fails, torchrun ends on all four, and each counts.
  podReplacementPolicy: Failed # A pod makes its last push before the next takes its place.
  template:
    spec:
      subdomain: run1
      restartPolicy: Never
      terminationGracePeriodSeconds: 3600 # For the last save and the last push.
      containers:
        - name: trainer
          image: your-trainer
          command: [artsync, run, /runs/run1, --node, auto, --resume, --snapshot-every, checkpoint, --keep-last, "2", --]
          args:
            - torchrun
            - --nnodes=$(NNODES)
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --nproc-per-node=auto
            - --master-addr=run1-0.run1
            - train.py
            - --out=/runs/run1
            - --resume-from={checkpoint}
          env:
            - {name: NNODES, value: "4"} # As `completions`, which no variable gives.
            - {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: "1800"} # Seconds to save after SIGTERM. The default is 30.
            - {name: ARTSYNC_TO, value: "s3://your-bucket/runs"}
          envFrom:
            - secretRef: {name: artsync}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - {name: runs, emptyDir: {}}
