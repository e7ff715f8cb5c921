package diagnosis

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/batchfit/batchfit/config"
	"github.com/batchfit/batchfit/internal/observe"
)

// findings returns them complete, ended ones too.
func (c *Consumers) findings(now time.Time, snapshot *Engine) []Finding {
	type key struct {
		stallSubject
		kind         StallKind
		topic, group string
	}
	alike := map[key][]stall{}
	for _, s := range c.confirmed(now) {
		if s.mayBeAtMarker(snapshot.topics[s.Topic]) {
			continue
		}
		k := key{s.subject(), s.Kind, s.Topic, s.Group}
		alike[k] = append(alike[k], s)
	}
	var found []Finding
	for runs := range maps.Values(alike) {
		found = append(found, stallFinding(runs, snapshot))
	}
	slices.SortFunc(found, func(a, b Finding) int { return cmp.Or(a.FirstSeen.Compare(b.FirstSeen), cmp.Compare(a.ID, b.ID)) })
	return found
}

// mayBeAtMarker reports whether the consumer may have read all but a transaction's marker. Older message formats have none,
// so a broker responds as it does for a batch that is too large. The topic is nil unless its producers were seen.
func (s *stall) mayBeAtMarker(t *topic) bool {
	return s.Kind == FetchTooSmall && s.Bytes == 0 && s.Lag == 1 && (t == nil || t.sizes.largest <= s.Allowed)
}

// stallFinding describes the largest of the runs that are open, or else the one that ended last.
func stallFinding(runs []stall, snapshot *Engine) Finding {
	f := Finding{Severity: isError, State: Active, FirstSeen: runs[0].firstAt}
	for _, s := range runs {
		if s.lastAt.After(f.LastSeen) {
			f.LastSeen = s.lastAt
		}
	}
	s := slices.MaxFunc(runs, func(a, b stall) int { return a.endedAt.Compare(b.endedAt) })
	open := slices.DeleteFunc(runs, func(s stall) bool { return !s.isOpen() })
	if len(open) > 0 {
		s = slices.MaxFunc(open, func(a, b stall) int { return cmp.Compare(a.Bytes, b.Bytes) })
	} else {
		f.State, f.EndedAt = Ended, s.endedAt
	}
	who := snapshot.identify(clientKey{s.Client.ID, s.Client.Host})
	f.Kind, f.Topic, f.Group = string(s.Kind), observe.Text(s.Topic), observe.Text(s.Group)
	switch s.Kind {
	case FetchTooSmall:
		s.describeSmallFetch(&f, who)
	case FetchSkips:
		s.describeSkips(&f, who)
	case ResponseTooLarge:
		s.describeLargeResponse(&f, who, snapshot.settings)
	case NoFetchVersion:
		s.describeOldMember(&f, who)
	case CommitTooLarge, AssignmentTooLarge:
		s.describeWrite(&f, who)
	default:
		s.describeStub(&f, who, snapshot.settings, len(open))
	}
	if len(open) > 1 {
		f.Evidence += fmt.Sprintf(" The same holds for at least %d of its partitions.", len(open))
	}
	if len(open) > 1 && s.stub == nil {
		f.Options = f.Options[:1] // skipping one batch would not be enough
	}
	subject := s.subject() // so a group's finding keeps its id when another member writes
	f.ClientID, f.Address = observe.Text(subject.id), subject.host
	f = f.complete("")
	f.ClientID, f.Address, f.User, f.Software = observe.Text(s.Client.ID), s.Client.Host, s.Client.User, who.label
	return f
}

// consumerSetting is a library's name for a setting. It is likely if that library is when the client's is not known.
type consumerSetting struct {
	library, name string
	likely        bool
}

var (
	partitionFetchSizes = []consumerSetting{
		{"Java", "max.partition.fetch.bytes", true}, {"kafka-python", "max_partition_fetch_bytes", true},
		{"kafka-node", "fetchMaxBytes", true}, {"no-kafka", "maxBytes", true},
		{"librdkafka", "fetch.message.max.bytes", false}, {"Sarama", "Consumer.Fetch.Default", false}, {"KafkaJS", "maxBytesPerPartition", false},
		{"franz-go", "FetchMaxPartitionBytes", false}, {"kafka-go", "ReaderConfig.MaxBytes", false},
	}
	responseLimits = []consumerSetting{
		{"librdkafka", "receive.message.max.bytes", true}, {"franz-go", "BrokerMaxReadBytes", true}, {"Sarama", "sarama.MaxResponseSize", true},
	}
)

// raise returns the option of giving a consumer's setting a number of bytes, or if that is 0, the topic's limit. It has no
// changes if the client's library lacks the setting.
func raise(settings []consumerSetting, who identity, bytes int) (o Option) {
	library := who.name
	for _, setting := range settings {
		if setting.library != library && (library != "" || !setting.likely) {
			continue
		}
		change := Change{Where: inClient, Setting: setting.name, Text: "set the consumer's " + setting.name + " to the topic's max.message.bytes"}
		if bytes > 0 {
			change.Value, change.Text = strconv.Itoa(bytes), fmt.Sprintf("set the consumer's %s to %d", setting.name, bytes)
		}
		if library == "" {
			change.Library = setting.library
		}
		o.Changes = append(o.Changes, change)
	}
	return o
}

// withHeadroom returns a number of two significant digits that is at least a quarter more.
func withHeadroom(bytes int) int { return roundUp(bytes + bytes/4) }

func (s *stall) place() string {
	place := fmt.Sprintf("partition %d of %s", s.Partition, observe.Printable(observe.Text(s.Topic)))
	if s.Offset >= 0 {
		return fmt.Sprintf("offset %d in %s", s.Offset, place)
	}
	return place
}

// split returns the option of having the producers' batches split. It has no changes unless the one in the way has several
// records.
func (s *stall) split() Option {
	const smallestUseful = 1 << 10
	if s.BatchOffsets < 2 || s.Allowed < smallestUseful {
		return Option{}
	}
	limit := strconv.Itoa(s.Allowed)
	return Option{Changes: []Change{{Where: inProxy, Setting: "--limit", Value: limit, Text: "send the topic's producers through batchfit in split mode with --limit " + limit}}}
}

// splitAndSkip is split for a consumer that has to get past a stored batch.
func (s *stall) splitAndSkip() Option {
	o := s.split()
	if len(o.Changes) == 0 {
		return o
	}
	return o.with(step(inApplication, fmt.Sprintf("move the consumer to offset %d in partition %d", s.NextOffset, s.Partition))).
		noting(fmt.Sprintf("A stored batch stays as it is, so the consumer misses up to %d records, and has to skip any other large batch that is stored by then.", s.BatchOffsets))
}

const laterBatches = "Later batches can be as large as the topic's max.message.bytes."

func (s *stall) raiseFetchSize(who identity) Option {
	bytes := max(withHeadroom(s.Bytes), s.TopicLimit)
	o := raise(partitionFetchSizes, who, bytes)
	switch {
	case len(o.Changes) == 0:
		return step(inClient, "raise the consumer's fetch size for a partition to the topic's max.message.bytes")
	case bytes == 0:
		return o.noting("kafka-configs.sh --describe --all shows that config.")
	case s.TopicLimit == 0:
		return o.noting(laterBatches)
	}
	return o
}

const beforeFetchV3 = "Before Fetch v3, a broker does not go over that size to return a whole batch."

func (s *stall) describeSmallFetch(f *Finding, who identity) {
	f.Title, f.LargestBatch, f.Limit = "A consumer is stuck on a batch over its fetch size", s.Bytes, s.Allowed
	cause := fmt.Sprintf("the batch there takes %d bytes", s.Bytes)
	if s.Bytes == 0 {
		cause = fmt.Sprintf("gets nothing although its lag is %d, so the batch there is larger, unless only transaction markers are left", s.Lag)
	}
	f.Evidence = fmt.Sprintf("%s is stuck at %s. It asks for %d bytes, and %s. %s It has asked %d times.", who, s.place(), s.Allowed, cause, beforeFetchV3, s.attempts)
	f.Options = offered(s.raiseFetchSize(who), s.splitAndSkip())
}

func (s *stall) describeSkips(f *Finding, who identity) {
	f.Title, f.LargestBatch, f.Limit = "A consumer skips records in batches over its fetch size", s.Bytes, s.Allowed
	skipped := s.place()
	if s.attempts > 1 {
		skipped += fmt.Sprintf(", and %d more up to offset %d", s.attempts-1, s.NextOffset-1)
	}
	f.Evidence = fmt.Sprintf("%s has skipped %s. It asks for %d bytes, and meets batches of up to %d bytes. %s", who, skipped, s.Allowed, s.Bytes, beforeFetchV3)
	f.Options = offered(
		s.raiseFetchSize(who).noting(fmt.Sprintf("To read what it skipped, then move it back to offset %d.", s.Offset)),
		s.split().noting("It still skips the large batches that are stored by then."))
}

func (s *stall) describeLargeResponse(f *Finding, who identity, settings *config.Config) {
	f.Title, f.Limit = "A consumer is stuck on a response that it does not accept", s.Allowed
	f.Evidence = fmt.Sprintf("%s is stuck at %s. It asks for %d bytes in all, and gets a response of %d bytes, since a broker always returns the first batch whole. "+
		"Its connection has ended on that response %d times.", who, s.place(), s.Allowed, s.Bytes, s.attempts)
	o := raise(responseLimits, who, withHeadroom(s.Bytes))
	o.Note = laterBatches
	if settings != nil && settings.Offloads() {
		o.Note = fmt.Sprintf("Later offloaded records can be as large as --offload-max, which is %d bytes, and other batches as the topic's max.message.bytes.", settings.LargestOffloaded())
	}
	if len(o.Changes) == 0 {
		o = step(inApplication, fmt.Sprintf("find in the consumer's log why it gives up, and give it the memory and the time for a response of %d bytes", s.Bytes))
	}
	f.Options = offered(o, s.splitAndSkip())
}

func (s *stall) describeOldMember(f *Finding, who identity) {
	f.Title = "A consumer is too old to fetch from this cluster"
	f.Evidence = fmt.Sprintf("%s has partitions in the group %s, and has sent no Fetch. Its requests are those of Java 0.10.2, whose newest Fetch is v3, and the broker's oldest is v%d. "+
		"Nobody reads those partitions while it is in the group.", who, observe.Printable(f.Group), s.Allowed)
	f.Options = []Option{{
		Changes: []Change{{Where: inClient, Setting: "kafka-clients", Value: "3.9.1", Text: "upgrade to kafka-clients 3.9.1"}},
		Note:    "Kafka 4 supports any release from 2.1.0 on. --bridge carries producers only.",
	}}
}

func (s *stall) describeWrite(f *Finding, who identity) {
	group, name := observe.Printable(f.Group), kerr.TypedErrorForCode(s.Error).Message
	if f.LargestBatch = s.Bytes; s.Kind == CommitTooLarge {
		f.Title = "A group's commits are too large for __consumer_offsets"
		f.Evidence = fmt.Sprintf("The group %s cannot commit, so it reads records again after a restart or a rebalance. %s commits for %d partitions at once, which makes a batch of up to about %d bytes in __consumer_offsets.",
			group, who, s.Partitions, s.Bytes)
	} else {
		f.Title = "A group's assignment is too large for __consumer_offsets"
		f.Evidence = fmt.Sprintf("The group %s cannot finish a rebalance, so it reads nothing. Its leader, %s, sends an assignment that with the members' subscriptions makes a record of about %d bytes in __consumer_offsets.",
			group, who, s.Bytes)
	}
	f.Evidence += fmt.Sprintf(" The coordinator has responded with %s to %s.", name, count(s.attempts, "attempt", "attempts in a row"))
	o := setting(inTopic, "the __consumer_offsets topic's ", "max.message.bytes", strconv.Itoa(withHeadroom(s.Bytes)))
	if s.Error == kerr.UnknownServerError.Code {
		f.Evidence += " Kafka gives that error for a write over the topic's limit, but also for other faults."
		o.Note = "If it is already as high, leave it: the cause is then another, which the coordinator's log names."
	}
	f.Options = []Option{o}
}
