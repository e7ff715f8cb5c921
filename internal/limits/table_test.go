package limits_test

import (
	"fmt"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/batchfit/batchfit/internal/limits"
	k "github.com/batchfit/batchfit/internal/testkit/kafkatest"
)

func TestFullTableDropsOtherTopicsForANewOne(t *testing.T) {
	table, entries := limits.NewTableWithin(20_000), map[[16]byte]*limits.Topic{}
	for i := range 200 {
		id, name := [16]byte{1, byte(i)}, fmt.Sprintf("%0249d", i)
		table.NameAll(&kmsg.MetadataResponse{Topics: []kmsg.MetadataResponseTopic{{Topic: &name, TopicID: id}}})
		entries[id], _ = table.TopicByID(id)
		k.Equal(t, "the new one", entries[id].Name, name)
	}
	named, kept := 0, 0
	for id, entry := range entries {
		if table.Topic(entry.Name) == entry {
			kept++
		}
		if _, ok := table.TopicByID(id); ok {
			named++
		}
	}
	k.Equal(t, "ids that keep their names", named, 5000/(96+249))
	k.Equal(t, "topics that are kept are within the rest", kept <= 15_000/(512+249), true)
}

func TestOverheardNamesNeverTakeThePlaceOfOthers(t *testing.T) {
	table, used := limits.NewTableWithin(20_000), "used"
	table.NameAll(&kmsg.MetadataResponse{Topics: []kmsg.MetadataResponseTopic{{Topic: &used, TopicID: [16]byte{2}}}})
	for i := range 2000 {
		table.Overhear([16]byte{1, byte(i), byte(i >> 8)}, fmt.Append(nil, "topic-", i))
	}
	for id, name := range map[[16]byte]string{{2}: used, {1}: "topic-0"} {
		topic, _ := table.TopicByID(id)
		k.Equal(t, "name", topic.Name, name)
	}
}
