package config

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

const (
	// NoState is the State of a proxy that keeps no journal.
	NoState = "none"

	topicScheme  = "kafka://"
	longestTopic = 249
	// defaultRetention is how long a broker remembers a producer by default (producer.id.expiration.ms).
	defaultRetention = 24 * time.Hour
	// leastRetention is the default delivery.timeout.ms: for that long a client retries.
	leastRetention = 2 * time.Minute
)

var (
	topicSyntax = regexp.MustCompile(`^[a-zA-Z0-9._-]+$`) // a count of repeats would cost every process 300 KB
	// likeURL matches what was meant as a URL, and not a Windows drive.
	likeURL = regexp.MustCompile(`^(?i)(kafka:|kafka//|[a-z][a-z0-9+.-]+:/)`)
)

// Journal holds the settings of the journal, which keeps retries exactly-once across restarts and replicas.
type Journal struct {
	// State is a folder, kafka://TOPIC or NoState. Empty leaves the choice to the program that runs the proxy.
	State          string        `placeholder:"DIR|kafka://TOPIC|none" help:"Where to keep the journal that makes retries exactly-once across restarts. Replicas share a topic. By default, a folder named after --listen in the user's state directory."`
	StateRetention time.Duration `placeholder:"DURATION" default:"24h" help:"How long the journal keeps a producer after its last split batch, such as 90m or 168h (default ${default})."`
}

// StateTopic returns the topic that State names, or "".
func (j *Journal) StateTopic() string {
	if len(j.State) < len(topicScheme) || !strings.EqualFold(j.State[:len(topicScheme)], topicScheme) {
		return ""
	}
	return strings.TrimSuffix(j.State[len(topicScheme):], "/")
}

// StateFolder returns the folder that State names, or "".
func (j *Journal) StateFolder() string {
	if strings.EqualFold(j.State, NoState) || likeURL.MatchString(j.State) {
		return ""
	}
	return j.State
}

// JournalRetention returns StateRetention, or its default if that is 0.
func (j *Journal) JournalRetention() time.Duration { return cmp.Or(j.StateRetention, defaultRetention) }

// stateProblem says why a value is no State, if so.
func stateProblem(state string) string {
	j := Journal{State: state}
	switch topic := j.StateTopic(); {
	case topic != "":
		return topicProblem(topic, "the journal")
	case likeURL.MatchString(state):
		return fmt.Sprintf("%q is not a folder, kafka://TOPIC or none", state)
	}
	return folderProblem(j.StateFolder(), "none, kafka://TOPIC")
}

// topicProblem says why a topic cannot be one of the proxy's own, if so.
func topicProblem(topic, use string) string {
	switch {
	case !topicSyntax.MatchString(topic) || len(topic) > longestTopic || isDots(topic):
		return fmt.Sprintf("%q is not a topic's name; write kafka://TOPIC with no host, since the topic is in the cluster of --brokers", topic)
	case slices.Contains([]string{"__consumer_offsets", "__transaction_state", "__share_group_state", "__cluster_metadata", "__remote_log_metadata"}, topic):
		return fmt.Sprintf("%s is Kafka's own topic; name one for %s alone", topic, use)
	}
	return ""
}

func isDots(name string) bool { return name == "." || name == ".." }

// folderProblem says why a folder is probably not what was meant, if so.
func folderProblem(folder, otherForms string) string {
	switch {
	case slices.Contains([]string{"off", "on", "no", "yes", "false", "true", "null", "disabled", "memory", "kafka"}, strings.ToLower(folder)):
		return fmt.Sprintf("%q would be a folder; write %s, or ./%s for a folder of that name", folder, otherForms, folder)
	case strings.HasPrefix(folder, "~"), strings.HasPrefix(folder, "$"):
		return fmt.Sprintf("%q is not expanded here; write the folder's full path", folder)
	}
	return ""
}

func isFolder(state string) bool {
	return (&Journal{State: state}).StateFolder() != "" && stateProblem(state) == ""
}

func (j *Journal) checkJournal(s *Security, wrong func(flag, problem string)) {
	if problem := stateProblem(j.State); problem != "" {
		wrong("state", problem)
	} else if j.StateTopic() != "" && s.SASLMechanism != "" && s.ServiceSASLMechanism == "" {
		wrong("state", "a topic needs --service-sasl-mechanism on a cluster with SASL; the account that is lent to clients is not used for the journal")
	}
	if j.JournalRetention() < leastRetention {
		wrong("state-retention", "must be at least 2m, which is how long clients retry a batch by default")
	}
}
